"""From a whole-slide image to normalised tiles of tissue, for any pathology network."""
