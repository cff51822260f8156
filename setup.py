"""The rest is in setup.cfg, which cannot add the presets in options/ to the packages it finds."""

from setuptools import find_packages, setup

setup(packages=[*find_packages(include=["xlm*"]), "xlm.presets", "xlm.presets.templates"])
