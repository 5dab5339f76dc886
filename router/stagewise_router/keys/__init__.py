"""API keys: the file that names them, who a secret belongs to, and what each key may use and has used."""
