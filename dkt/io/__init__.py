"""Users' files: images, video, annotations, tables and corpora."""
