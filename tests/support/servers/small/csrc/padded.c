int padded(int rows) { return (rows + STEP - 1) / STEP * STEP; }
