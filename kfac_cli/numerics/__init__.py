"""The mathematics. It knows no paths, options or wording."""
