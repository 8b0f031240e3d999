"""The sources of bulk jobs: directories, S3 prefixes and URL lists."""
