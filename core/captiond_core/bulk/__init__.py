"""Jobs over a whole directory, bucket or URL list, and the schedules that start them."""
