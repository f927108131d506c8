"""What a data set is: its description, its images and labels, and the catalogue of known ones."""
