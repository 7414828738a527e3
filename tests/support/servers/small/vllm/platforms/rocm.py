_GCN_ARCH = "gfx942"
