"""From files to labelled images, and from stored images to the views that a model sees."""
