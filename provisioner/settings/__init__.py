"""One model of the settings, fed by flags, the environment and TOML."""
