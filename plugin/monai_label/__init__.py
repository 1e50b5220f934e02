"""MONAI Label as a client of Antrum's API. It runs in a virtual environment of its own."""
