"""What CANN would do for the real torch-npu. `../native` has the rest."""
