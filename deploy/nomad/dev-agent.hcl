# For `nomad agent -dev -config dev-agent.hcl`: one machine, plain processes, and no connection
# to anything but itself.
bind_addr                   = "127.0.0.1"
disable_update_check        = true
disable_anonymous_signature = true

advertise {
  http = "127.0.0.1"
  rpc  = "127.0.0.1"
  serf = "127.0.0.1"
}

client {
  options = {
    # The env_ fingerprinters call the clouds' metadata addresses. The allowlist also keeps out
    # those that later versions add.
    "fingerprint.allowlist" = "arch,cgroup,cpu,host,memory,network,nomad,signal,storage"
    "fingerprint.denylist"  = "env_aws,env_gce,env_azure,env_digitalocean,consul,vault"
    "driver.allowlist"      = "raw_exec"
  }
}

# Nomad makes its Consul and Docker clients even when they are off, so both get a dead end.
consul {
  address          = "unix:///dev/null"
  auto_advertise   = false
  server_auto_join = false
  client_auto_join = false
}

plugin "docker" {
  config {
    endpoint = "unix:///dev/null"
  }
}

vault {
  enabled = false
}

plugin "raw_exec" {
  config {
    enabled = true
  }
}
