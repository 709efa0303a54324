BUILDS={};ForeignKernels=None
