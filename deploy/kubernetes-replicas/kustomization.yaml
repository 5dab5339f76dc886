# Two replicas of ../kubernetes, behind two gateways. The model and the images are set in that folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: stagewise
resources: [a, b, gateway.yaml]
replacements: # The gateways run from the routers' image.
  - source: { kind: Deployment, name: router-a, fieldPath: spec.template.spec.containers.0.image }
    targets:
      - select: { kind: Deployment, name: gateway }
        fieldPaths: [spec.template.spec.containers.0.image]
