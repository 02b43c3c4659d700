# Training on two nodes of two GPUs. The cluster exists only while the job runs.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayrcnn-train
  namespace: rayrcnn
spec:
  entrypoint: >-
    python jobs/train.py s3://my-photos/labelled s3://my-results/rayrcnn/model
    --device cuda --workers 4
  backoffLimit: 2  # a retry carries on from the last save
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}  # its cores are for the driver
      template:
        spec:
          serviceAccountName: rayrcnn
          containers:
            - name: head
              image: my-registry/rayrcnn:0.1.0
              envFrom:
                - secretRef: {name: rayrcnn-s3, optional: true}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: rayrcnn
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: my-registry/rayrcnn:0.1.0
                envFrom:
                  - secretRef: {name: rayrcnn-s3, optional: true}
                resources:
                  limits: {cpu: "12", memory: 48Gi, nvidia.com/gpu: 2}
