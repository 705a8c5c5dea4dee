"""What is known about the target model without loading it."""
