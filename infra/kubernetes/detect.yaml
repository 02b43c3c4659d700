# Detection on one to eight GPUs. The cluster exists only while the job runs.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rayrcnn-detect
  namespace: rayrcnn
spec:
  entrypoint: >-
    python jobs/detect_bucket.py s3://my-photos/2026 s3://my-results/rayrcnn/photos
    --device cuda --max-gpus 8
  backoffLimit: 2  # a retry carries on from the last commit
  activeDeadlineSeconds: 72000
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 60}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}  # its cores are for the driver, which lists and commits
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
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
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
                  limits: {cpu: "12", memory: 48Gi, nvidia.com/gpu: 1}
