"""The backend of real sites: what crosses to them and back. It knows no network."""
