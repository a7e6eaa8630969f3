# AsyncWebRL with a learner on two nodes of eight GPUs, and 16 inference replicas of one.
recipe        = "asyncwebrl"
run           = "asyncwebrl"
images        = "my-team/surfrl-"
learner_nodes = 2
gpus          = { learner = 8, inference = 1 }
replicas      = { inference = 16, browsers = 8 }
settings      = ["browsers.pages=48"]
cpu_mhz       = { coordinator = 8000, inference = 16000, learner = 64000, checkpoints = 16000, browsers = 64000 }
memory_mib    = { coordinator = 16384, inference = 65536, learner = 524288, checkpoints = 16384, browsers = 32768 }
