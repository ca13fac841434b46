"""`watch_nonfinite`: where the first NaN is born."""
