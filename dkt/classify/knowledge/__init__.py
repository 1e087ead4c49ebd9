"""What is known of classes without images: hierarchy, attributes, relatedness."""
