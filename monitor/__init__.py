"""Plans, the fold from events to statistics, the tests and the decisions. No network, no clock."""
