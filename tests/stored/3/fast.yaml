precision: fast
calibration: photos/
