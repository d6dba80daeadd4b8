def plan_matmul(*a):
    raise NotImplementedError
