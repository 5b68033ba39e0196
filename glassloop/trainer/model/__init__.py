"""The speed machinery behind `Policy`: packing, attention, the chunked head and DeepSpeed."""
