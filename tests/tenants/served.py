"""The office, for the command line to load."""

from tenants.office import Office

app = Office().app()
