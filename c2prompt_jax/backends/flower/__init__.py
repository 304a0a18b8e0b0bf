"""Carries the messages of `backends.sites` on Flower. Only this folder and `deployment.apps` import it."""
