"""What any long job needs: files, processes, retries, errors and progress."""
