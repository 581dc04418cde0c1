# A client needs only the socket's folder. It needs no privilege, and none of the host's namespaces.
apiVersion: v1
kind: Pod
metadata:
  name: npud-client
  namespace: npud
spec:
  nodeSelector:
    npud: enabled
  restartPolicy: Never
  containers:
    - name: client
      image: npud:0.1.0
      args: [devices]
      securityContext:
        runAsUser: 1000
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
      # To map shared memory, a pod also needs CANN in its image, and the chip from the device plugin:
      # resources: {limits: {huawei.com/Ascend910: 1}}
      volumeMounts:
        # Mount the folder and not the socket, because a restarted daemon creates a new socket.
        - {name: socket, mountPath: /run/npud, readOnly: true}
  volumes:
    - name: socket
      hostPath: {path: /run/npud, type: Directory}
