# A small on-demand head, and up to eight spot GPU workers that exist only while there is work.
cluster_name: rayrcnn
auth_mode: token
max_workers: 8
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: my-registry/rayrcnn:0.1.0
  container_name: rayrcnn
  run_options: [--ulimit nofile=65536:65536]
  worker_run_options: [--gpus all]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # its cores are for the driver, which lists and commits
    node_config:
      InstanceType: m6i.xlarge
      # Ubuntu with Docker, NVIDIA's container toolkit and driver 580 or newer.
      ImageId: &image ami-my-gpu-image
      # Without a profile, Ray would make one with full access to S3.
      IamInstanceProfile: {Name: rayrcnn-head}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g6.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      IamInstanceProfile: {Name: rayrcnn-worker}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings: *disk

initialization_commands: []  # log in to a private image registry here

# The image has everything, and Ray's default commands would install over it.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
