"""The built-in checks. Importing a module here declares its checks."""
