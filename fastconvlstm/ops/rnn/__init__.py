"""One recurrent layer, in one direction, over a whole sequence."""
