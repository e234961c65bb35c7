"""The host side of each kernel: its config, arguments and grid."""
