# A Job whose sidecar gives it a scratch volume. Only the sidecar is privileged. It needs Kubernetes 1.29 or later.
# Set the image, which needs the spillfs package, the command, and the path of the drive.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      restartPolicy: Never
      initContainers:
        - name: spillfs
          image: &image example.com/trainer:latest
          # A sidecar: it starts before the job, and is stopped after it.
          restartPolicy: Always
          command: [spillfs, mount, /spill/mnt, --scratch, --foreground, --allow-other]
          args: [--store=/nvme0, --cache=4G, "--metrics=0.0.0.0:9464"]
          securityContext:
            # Bidirectional propagation needs it.
            privileged: true
            runAsUser: 0
          resources:
            requests: { cpu: "2", memory: 5Gi }
          ports:
            - { name: metrics, containerPort: 9464 }
          startupProbe:
            exec:
              command: [spillfs, stats, /spill/mnt]
            periodSeconds: 1
            failureThreshold: 120
          lifecycle:
            postStart:
              exec:
                # The volume's root is the daemon's, and the job may be any user.
                command: [sh, -c, "until spillfs stats /spill/mnt; do sleep 0.1; done; chmod 1777 /spill/mnt"]
          volumeMounts:
            - { name: spill, mountPath: /spill, mountPropagation: Bidirectional }
            - { name: nvme0, mountPath: /nvme0 }
      containers:
        - name: train
          image: *image
          command: [deepspeed, train.py]
          env:
            - { name: SPILLFS_DIR, value: /spill/mnt }
            # Does what `spillfs run --deepspeed` does.
            - { name: PYTHONPATH, value: /spill/mnt/.spillfs }
          volumeMounts:
            - { name: spill, mountPath: /spill, mountPropagation: HostToContainer }
      volumes:
        - { name: spill, emptyDir: {} }
        - { name: nvme0, hostPath: { path: /nvme0/spill, type: DirectoryOrCreate } }
