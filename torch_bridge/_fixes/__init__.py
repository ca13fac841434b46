"""Every fix, sorted by what a user would call it. Importing a module registers its fixes."""
