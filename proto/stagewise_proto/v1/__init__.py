"""Version 1 of the stage protocol, generated from stage.proto by `make proto`."""
