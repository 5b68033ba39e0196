"""Problems in, scored groups out: data, engines and rewards."""
