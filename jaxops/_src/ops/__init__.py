"""The ops. Each has its value, backward rule and public function in one file."""
