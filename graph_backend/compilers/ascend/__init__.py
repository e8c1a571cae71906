"""The compilers for Ascend NPUs: GE through torchair, and ACL graphs through npugraph_ex."""
