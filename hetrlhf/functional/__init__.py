"""The formulas, as pure functions of tensors."""
