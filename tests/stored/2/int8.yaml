precision: int8
calibration: photos/
