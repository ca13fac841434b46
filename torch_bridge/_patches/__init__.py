"""Fixes of what lies outside the dispatcher. Importing a module registers its fixes."""
