"""How an nnpackage is recognized: as a folder, or as a zip archive of one."""

MANIFEST = "metadata/MANIFEST"
ZIP_MAGIC = b"PK\x03\x04"
