apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  # A new pod starts only once the old one has ended, so that two never publish at once.
  podReplacementPolicy: Failed
  template:
    metadata:
      labels: { app: trainer, weightsync: member }
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { fsGroup: 1000 }
      initContainers:
        # A sidecar: it starts before the trainer and stops after it, and the Job does not wait for it.
        - name: weightsync
          image: weightsync
          args: [run]
          restartPolicy: Always
          env:
            - { name: WEIGHTSYNC_JOIN_FILE, value: /run/tickets/writer.ticket }
            - { name: WEIGHTSYNC_VIA, value: "weightsync:7447" }
            - { name: WEIGHTSYNC_EPHEMERAL, value: "1" }
            - { name: WEIGHTSYNC_MODEL, value: policy }
            - { name: WEIGHTSYNC_HTTP, value: "0.0.0.0:9447" }
          ports:
            - { name: mesh, containerPort: 7447 }
            - { name: status, containerPort: 9447 }
          startupProbe:
            httpGet: { path: /healthz, port: status }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /healthz, port: status }
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: { cpu: "1", memory: 8Gi }
            limits: { memory: 8Gi }
          securityContext:
            runAsUser: 1000
            runAsGroup: 1000
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/weightsync }
            - { name: tickets, mountPath: /run/tickets, readOnly: true }
      containers:
        # Yours, with the Python client in it. To enter the data folder it runs as root or as user 1000.
        - name: trainer
          image: trainer
          command: [python, train.py]
          env:
            - { name: WEIGHTSYNC_DIR, value: /var/lib/weightsync/node }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: data, mountPath: /var/lib/weightsync }
      volumes:
        - { name: data, emptyDir: {} }
        - name: tickets
          secret:
            secretName: weightsync-tickets
            defaultMode: 0440
            items: [{ key: writer.ticket, path: writer.ticket }]
