"""Chooses defaults, on seen tasks that are held out of MSF."""
