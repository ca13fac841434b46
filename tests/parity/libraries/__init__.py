"""Programs on other libraries. Each public function of a module here takes a device."""
