"""The code that the guarantee rests on."""
