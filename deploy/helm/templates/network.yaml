apiVersion: v1
kind: Service
metadata:
  {{- include "stoker.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "stoker.frontLabels" . | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    {{- if .Values.grpc }}
    - {name: grpc, port: 8001, targetPort: grpc}
    {{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "stoker.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "stoker.frontLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  # An empty list drops its rule, since a rule with no sources would admit everyone.
  ingress:
    {{- with .Values.networkPolicy.clients }}
    - from: {{ toJson . }}
      ports: [{port: http}, {port: grpc}]
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{ toJson . }}
      ports: [{port: metrics}]
    {{- end }}
{{- end }}
