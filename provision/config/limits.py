"""Limits on the size of input files. docs/reference/inventory.md lists the same numbers."""

FILE_BYTES = 8 * 1024 * 1024
HOSTS = 50_000
MEMBERSHIPS = 500_000  # of a host or a group in a group
NESTING = 40  # of values, of groups and of references
VALUES = 1_000_000  # in one YAML file, with its aliases expanded
CHARS_PER_VALUE = 100  # longer text counts as several values
LINE_CHARS = 65_536  # in an INI file
TEMPLATE_CHARS = 1_000_000  # in the result of one variable's templates
LOOP_PASSES = 1_000_000  # of all loops in one template
SHOWN_VALUES = 1_000_000  # that `inventory` prints, for all its hosts together
SHOWN_CHARS = 50_000_000  # the same
