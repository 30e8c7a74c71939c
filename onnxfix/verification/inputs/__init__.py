"""The inputs that models are run on: those that the user gives, and generated ones."""
