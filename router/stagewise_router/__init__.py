"""The router: API, scheduler, prefix cache and placement. It never imports torch. Internal."""
