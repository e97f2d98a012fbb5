"""From text to tokens and back. Nothing here is imported until text is used."""
