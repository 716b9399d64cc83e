apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  selector:
    matchLabels: { app: engine }
  # When no trainer runs, the old pods are the only source of the weights. So one goes only when a new one is ready.
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  template:
    metadata:
      labels: { app: engine, weightsync: member }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: { fsGroup: 1000 }
      containers:
        # Not an init container, which would be stopped last: it must leave the mesh as soon as vLLM begins to stop.
        - name: weightsync
          image: weightsync
          args: [run]
          env:
            - { name: WEIGHTSYNC_JOIN_FILE, value: /run/tickets/reader.ticket }
            - { name: WEIGHTSYNC_VIA, value: "weightsync:7447" }
            - { name: WEIGHTSYNC_EPHEMERAL, value: "1" }
            - { name: WEIGHTSYNC_MODEL, value: policy }
            - { name: WEIGHTSYNC_HTTP, value: "0.0.0.0:9447" }
            - { name: WEIGHTSYNC_MIRROR, value: /srv/models }
            - { name: WEIGHTSYNC_ENGINE, value: "vllm=http://127.0.0.1:8000" }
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
          # This fails during each reload, on all pods at once, while vLLM only makes requests wait. So it has a minute.
          readinessProbe:
            httpGet: { path: /readyz, port: status }
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 30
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
            - { name: models, mountPath: /srv/models }
        - name: vllm
          image: vllm
          command: [sh, -c]
          args:
            - |
              trap exit TERM
              until [ -e /srv/models/policy ]; do sleep 1; done
              exec vllm serve /srv/models/policy --served-model-name policy --host 127.0.0.1 --port 8000
          env:
            - { name: VLLM_SERVER_DEV_MODE, value: "1" }
            - { name: VLLM_NO_USAGE_STATS, value: "1" }
          resources:
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: models, mountPath: /srv/models, readOnly: true }
            - { name: shared-memory, mountPath: /dev/shm }
        # vLLM's routes for reloading have no authentication. So it listens on loopback, and this passes on only /v1.
        - name: proxy
          image: nginx
          command: [nginx, -e, stderr, -c, /run/proxy/nginx.conf]
          ports:
            - { name: api, containerPort: 8080 }
          readinessProbe:
            httpGet: { path: /health, port: api }
            periodSeconds: 2
            timeoutSeconds: 5
          securityContext:
            runAsUser: 1000
            runAsGroup: 1000
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: proxy, mountPath: /run/proxy, readOnly: true }
            - { name: proxy-cache, mountPath: /var/cache/nginx }
      volumes:
        - { name: data, emptyDir: {} }
        - name: tickets
          secret:
            secretName: weightsync-tickets
            defaultMode: 0440
            items: [{ key: reader.ticket, path: reader.ticket }]
        - { name: models, emptyDir: {} }
        - { name: shared-memory, emptyDir: { medium: Memory } }
        - { name: proxy, configMap: { name: engine-proxy } }
        - { name: proxy-cache, emptyDir: {} }
---
# For requests. It has only the pods whose vLLM holds the weights.
apiVersion: v1
kind: Service
metadata:
  name: engine
spec:
  selector: { app: engine }
  ports:
    - { name: api, port: 80, targetPort: api }
