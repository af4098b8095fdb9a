"""The dotted names under which earlier releases had the public classes. Configs and pickles hold them."""
